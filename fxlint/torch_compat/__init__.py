"""Every use of a private torch API, so that a new release has one place to break."""
