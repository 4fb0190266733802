"""Scripts for developers. A regular package, so that no installed `tools` is found first."""
