"""What every layer uses: errors, the operation context, the home folder, logs and units."""
