"""The expert layer, and how tokens reach their experts: dispatch, the exchange between devices, and kernels."""
