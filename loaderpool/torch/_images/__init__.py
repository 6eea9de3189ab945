"""torchvision's image pipelines, with the same bits in less time. Importing any module here imports Pillow."""
