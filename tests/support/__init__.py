"""What the tests share: real servers, and data written without Forebay."""
