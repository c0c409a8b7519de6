"""The mathematics. It imports torch and SciPy, never PyG or DGL."""
