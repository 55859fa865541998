def repository(): pass
