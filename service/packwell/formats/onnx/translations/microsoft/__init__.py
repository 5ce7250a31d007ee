"""Translates the operators of ONNX Runtime's own domain, `com.microsoft`, into standard ones."""

from packwell.formats.onnx.translations.microsoft import floats, quantized
from packwell.formats.onnx.translator import Translations

TRANSLATIONS: Translations = floats.TRANSLATIONS | quantized.TRANSLATIONS
