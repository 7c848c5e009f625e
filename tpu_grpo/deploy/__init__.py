"""Getting a run onto TPUs: the table of slices, the memory plan, and the manifests for GKE."""
