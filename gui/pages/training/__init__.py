"""Starting training runs and watching them."""
