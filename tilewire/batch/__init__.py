"""`tilewire batch`: answers every input of a folder or manifest once, across restarts."""
