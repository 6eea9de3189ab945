"""torchvision's transforms, fused.

- The bytes, strides, draws and errors are those of the steps themselves. An unknown or patched step runs as it is.
- Hooks go on the libraries' classes only in a worker, and do nothing once its epoch's shortcut is closed.
- Only this package imports Pillow.
- Where the library is as quick, a step is left to it: one that only crops, flips or copies a large decoded image, and
  geometry on a large tensor, unless its channels come last in memory and `Normalize` follows.
- A `Compose` on a thread of the user's runs as it is until it has been checked on the loader's.
"""
