"""What every layer needs: arguments, status codes, batching, programs and platforms."""
