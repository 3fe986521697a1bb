"""The ops on meshes of devices, and across processes."""
