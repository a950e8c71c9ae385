//! Builds the program of each supported architecture from a GGUF.
