"""The flat buffers that hold the parameters, the gradients and the state."""
