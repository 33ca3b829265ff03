"""Export versions as files for other programs. Nothing here touches weights that are being served."""
