"""What a toolchain would make of a whole model: its layers, their cost, and their rounding."""
