"""How torch is running a call, and the wrapper through which every public call enters."""
