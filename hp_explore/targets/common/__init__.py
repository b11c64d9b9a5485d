"""What every target needs: shards, reductions, clocks, random numbers and limits."""
