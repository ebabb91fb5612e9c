"""The stages that turn a marked program into steps, which are the same for all ranks."""
