//! Overlay's controller: replicated intent, the CA and route distribution.
