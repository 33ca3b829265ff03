"""Places that hold files under keys: a folder, an fsspec URL, or Vercel Blob."""
