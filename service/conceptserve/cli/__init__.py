"""The `conceptserve` command. Commands import what they need when they run."""
