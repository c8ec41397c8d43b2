version: v2
lint:
  use: [STANDARD, COMMENTS]
  ignore: [inference] # its names are the protocol's
breaking:
  use: [FILE]
