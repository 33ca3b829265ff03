"""The engine and its clients. The public Python API is `greenroom.core.client`."""
