//! Where weights live on the host: experts in RAM, n-gram rows on disk.
