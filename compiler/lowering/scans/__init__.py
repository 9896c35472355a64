"""What becomes of the scans of every front end, once autodiff has run and the device is known."""
