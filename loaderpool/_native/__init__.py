"""The built extensions. Their source is in csrc/, and their documentation in the .pyi files here."""
