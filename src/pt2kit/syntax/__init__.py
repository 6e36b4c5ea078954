"""Archive text to inert trees. Nothing here evaluates, imports or unpickles."""
