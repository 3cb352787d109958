"""The keys that a config gains from the classes it names: its method, client selection, stages and aggregator."""

from collections.abc import Iterable
from dataclasses import dataclass

from raysim.config.defaults import Values
from raysim.config.key_suggestions import suggest_key
from raysim.config.layers import Layer, list_stage_sections
from raysim.config.messages import make_inapplicable_key_error, validate_settings
from raysim.config.methods import BUILT_IN, Method
from raysim.config.parts import PART_SECTIONS, Choice, built_in, find_part, find_stage
from raysim.config.schema import STANDARD_KEYS, find_class_key, find_section, is_own_code, is_stage_key, list_keys
from raysim.core.errors import ConfigError


@dataclass(frozen=True)
class NamedClasses:
    method: Method
    parts: dict[str, Choice | None]
    """By section, such as `compression` or `stages.0`. None stands for a stage that is off."""

    @classmethod
    def find(cls, method: Method, values: Values) -> "NamedClasses":
        """Return the classes that these values name, once the defaults are among them."""
        parts = {section: find_part(section, values[find_class_key(section)]) for section in PART_SECTIONS}
        return cls(method, parts | _find_listed_stages(values))

    @property
    def by_section(self) -> dict[str, Choice | None]:
        return {"algorithm": self.method, **self.parts}

    def list_known_keys(self) -> list[str]:
        """Return the keys of these sections: the standard ones, and then the classes' own."""
        keys = [key for section in self.by_section for key in _list_standard_keys(section)]
        for section, choice in self.by_section.items():
            if choice:
                keys += [f"{section}.{name}" for name in choice.settings.model_fields]
        return keys

    def find_foreign_keys(self, settings: Values) -> list[str]:
        """Return the keys in these sections that the named class does not have."""
        sections = self.by_section
        known_keys = self.list_known_keys()
        return [key for key in settings if find_section(key) in sections and key not in known_keys]

    def refuse_foreign_keys(self, settings: Values) -> None:
        foreign_keys = self.find_foreign_keys(settings)
        if not foreign_keys:
            return
        key = foreign_keys[0]
        section = find_section(key)
        choice = self.by_section[section]
        if choice is None:
            raise make_inapplicable_key_error(key, f"would be ignored without {find_class_key(section)}.")
        name = key.removeprefix(f"{section}.")
        owners = [other.name for other in _list_built_in(section) if name in other.settings.model_fields]
        if owners:
            hint = f"It belongs to {find_class_key(section)}={' or '.join(owners)}."
            # What one method has as a setting, as MOON has `mu`, is often an optimizer's key too.
            hint = f"{hint} {suggest_key(key, [*list_keys('client'), *list_keys('server')])}".rstrip()
        else:
            hint = suggest_key(key, [*self.list_known_keys(), *STANDARD_KEYS])
        hint = hint or f"It has {', '.join(choice.settings.model_fields) or 'none'}."
        raise make_inapplicable_key_error(key, f"{choice.name} has no setting {name!r}. {hint}")

    def refuse_lack_of_public_data(self) -> None:
        """Refuse a method or an aggregation rule that needs `data.public`, for a config without it."""
        if self.method.traits.needs_public_data:
            raise ConfigError(f"data.public: {self.method.name} needs a share of the data to be public, such as 0.1.")
        rule = self.parts["aggregation"]
        # The default rule's class is not loaded, since that would import PyTorch.
        if rule and isinstance(rule.source, type) and rule.load().needs_public_data:
            raise ConfigError(f"data.public: {rule.name} needs a share of the data for the server, such as 0.01.")

    def validate_own_settings(self, values: Values) -> Layer:
        """Return all of the classes' own settings by dotted key, with their defaults."""
        own_values: Layer = {}
        for section, choice in self.by_section.items():
            if choice is None:
                continue
            prefix = f"{section}."
            standard_keys = _list_standard_keys(section)
            own_keys = [key for key in values if key.startswith(prefix) and key not in standard_keys]
            given = {key.removeprefix(prefix): values[key] for key in own_keys}
            method_defaults = self.method.traits.defaults
            for name in choice.settings.model_fields:
                if prefix + name in method_defaults:
                    given.setdefault(name, method_defaults[prefix + name])
            settings = validate_settings(choice.settings, given, prefix)
            code = {name: value for name, value in given.items() if is_own_code(prefix + name, value)}
            dumped = settings.model_dump(mode="json", exclude=set(code)) | code
            own_values |= {prefix + name: value for name, value in dumped.items()}
        return own_values


def _find_listed_stages(values: Values) -> dict[str, Choice]:
    stages = {}
    for index, section in enumerate(list_stage_sections(values)):
        if section != f"stages.{index}":
            raise ConfigError(f"{section}: there is no stages.{index} before it. Entries are counted from 0.")
        class_key = find_class_key(section)
        if class_key not in values:
            stray_key = next(key for key in values if find_section(key) == section)
            raise make_inapplicable_key_error(stray_key, f"would be ignored without {class_key}.")
        stages[section] = find_stage(values[class_key], class_key)
    return stages


def _list_standard_keys(section: str) -> list[str]:
    return [find_class_key(section)] if is_stage_key(section) else list_keys(section)


def _list_built_in(section: str) -> Iterable[Choice]:
    if section == "algorithm":
        return BUILT_IN.values()
    if is_stage_key(section):
        return [*built_in("compression"), *built_in("adversary")]
    return built_in(section)
