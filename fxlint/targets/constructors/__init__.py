"""Works out the constructor arguments that nobody gave. Each is a text that `--init` takes."""
