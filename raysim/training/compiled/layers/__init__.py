"""The layers that the compiled path knows, with one module for each family.

To add a layer, write a module here, with no list to add it to. `embedding.py` is a short example. It has:

1. A frozen dataclass that derives from `graph.Layer`, with the layer's settings.
2. A function under `@lowers` or `@lowers_module`, which takes PyTorch's arguments and adds that layer to the graph. It
   works out and checks every shape, since the kernels check none, and `require` refuses with a reason. Its tensors
   are views, as `tensors.py` explains. `GraphBuilder.read_as` gives one as a feature map, with any axes as channels.
3. A function under `@emit_layer.register`, which lists the layer's kernel calls, forwards and backwards.

New kernels go into a header in `kernels/`, which `kernels.cpp` includes. Last, let the random networks of
tests/training/compiled/families/ draw the layer. That compares it with autograd, and runs it under the sanitizer.
"""
