"""Values and gradients, in the user's dtypes or in float64, on devices."""
