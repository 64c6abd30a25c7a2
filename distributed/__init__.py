"""Where ranks run. Imported as `autodeploy.distributed`."""
