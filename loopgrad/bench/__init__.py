"""The benchmark harness behind `loopgrad bench`."""
