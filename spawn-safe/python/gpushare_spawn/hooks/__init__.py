"""What runs inside a program that works: it watches imports, CUDA and forks, and changes no result."""
