"""What every layer uses: errors, warnings, settings, progress, storage and hashing."""
