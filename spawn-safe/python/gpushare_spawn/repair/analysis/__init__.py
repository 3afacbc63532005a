"""Tells from a child's bytecode and data whether it will use the GPU. Runs none of the program's code."""
