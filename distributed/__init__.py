"""The processes of a job and the sockets between them. Imported as `autodeploy.distributed`."""
