"""What every layer of the package shares: values, argument checks, dtypes and the choice of backend."""
