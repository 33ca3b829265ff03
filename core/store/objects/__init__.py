"""Object stores, which hold files under keys: a folder, an fsspec URL, or Vercel Blob."""
