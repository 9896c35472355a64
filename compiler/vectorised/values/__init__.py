"""What stands in for the numbers and tensors of a function, and writes its statements down."""
