"""Algorithms in which ranks pass tensors to their neighbours while they carry out one call.

Each is a class with two generators, which every rank of a group runs in step:

- `forward(place, *tensors, **options)` returns the result, and the tensors to save.
- `backward(place, gradient, *saved, **options)` returns a gradient for each of `tensors`.

`wait = yield tensors, offset` starts sending to the rank `offset` ahead, around the ring, and
`wait()` gives what the rank `offset` behind has sent. So the local target and an exported file run
the same code. That file copies it as text, so it uses only torch and this package.
"""
