//! Catalogue, download and safetensors import.
