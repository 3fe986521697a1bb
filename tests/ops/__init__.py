"""Values and gradients. These run on every backend, the simulator included."""
