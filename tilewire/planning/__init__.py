"""`tilewire plan`: from a model, a GPU and a workload to the size of each tier."""
