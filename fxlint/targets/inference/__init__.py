"""Works out the inputs that nobody gave."""
