"""Running a program without a GPU or its memory, and putting back all that it changes."""
