"""torchvision's transforms, fused.

- The bytes, strides, draws and errors are those of the steps themselves. An unknown or patched step runs as it is.
- Hooks go on the libraries' classes only in a worker, and do nothing once its epoch's shortcut is closed.
- Only this package imports Pillow.
"""
