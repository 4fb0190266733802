"""What the back ends share: LLVM IR as text, the primitives in it, and its compilation."""
