"""`ramet serve`: HTTP in this process, and the step loop in another."""
