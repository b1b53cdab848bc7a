"""The label table that `mixserve label` maintains, and its write-ahead journal."""
