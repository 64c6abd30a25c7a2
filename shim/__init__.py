"""The shapes of other systems, over this engine. Imported as `autodeploy.shim`."""
