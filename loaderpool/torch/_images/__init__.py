"""torchvision's transforms, fused.

- The bytes, strides, draws and errors are those of the steps themselves. An unknown or patched step runs as it is.
- Only this package imports Pillow.
"""
