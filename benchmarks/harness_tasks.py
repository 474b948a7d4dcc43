"""Two small tasks for lm-evaluation-harness, which ask for capitals. A small model misses some of them."""

import json
import re
from pathlib import Path

GENERATION, CHOICE = "capitals_generated", "capitals_chosen"

_CITIES = """
    France: Paris, Lyon, Nice               Australia: Canberra, Sydney, Perth      Japan: Tokyo, Osaka, Kyoto
    Canada: Ottawa, Toronto, Montreal       Italy: Rome, Milan, Naples              Turkey: Ankara, Istanbul, Izmir
    Spain: Madrid, Seville, Valencia        Morocco: Rabat, Casablanca, Tangier     Egypt: Cairo, Luxor, Aswan
    Nigeria: Abuja, Lagos, Kano             Peru: Lima, Cusco, Arequipa             Pakistan: Islamabad, Karachi, Lahore
    Kenya: Nairobi, Mombasa, Kisumu         Vietnam: Hanoi, Hue, Haiphong           Norway: Oslo, Bergen, Trondheim
    Myanmar: Naypyidaw, Yangon, Mandalay    Poland: Warsaw, Krakow, Gdansk          Tanzania: Dodoma, Arusha, Mwanza
    Greece: Athens, Sparta, Patras          Kazakhstan: Astana, Almaty, Shymkent    Austria: Vienna, Graz, Salzburg
    Ecuador: Quito, Guayaquil, Cuenca       Portugal: Lisbon, Porto, Braga          Belize: Belmopan, Dangriga, Corozal
    Ireland: Dublin, Cork, Galway           Malawi: Lilongwe, Blantyre, Zomba       Sweden: Stockholm, Malmo, Uppsala
    Cameroon: Yaounde, Douala, Garoua       Cuba: Havana, Trinidad, Holguin         Bhutan: Thimphu, Paro, Punakha
    Germany: Berlin, Munich, Hamburg        Zambia: Lusaka, Ndola, Kitwe            China: Beijing, Shanghai, Wuhan
    Ghana: Accra, Kumasi, Tamale            Finland: Helsinki, Turku, Tampere       Laos: Vientiane, Pakse, Thakhek
    Hungary: Budapest, Szeged, Debrecen     Mali: Bamako, Timbuktu, Gao             Iran: Tehran, Isfahan, Shiraz
    Slovenia: Ljubljana, Maribor, Koper
"""
"""Each country's capital, and two other cities."""

_TASKS: dict[str, dict[str, object]] = {
    GENERATION: {
        "output_type": "generate_until",
        "doc_to_text": "The capital of Russia is Moscow.\nThe capital of {{country}} is",
        "doc_to_target": " {{cities[answer]}}",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 6, "temperature": 0},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    },
    CHOICE: {
        "output_type": "multiple_choice",
        "doc_to_text": "The capital of {{country}} is",
        "doc_to_choice": "cities",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    },
}


def write_tasks(folder: Path, limit: int | None = None) -> Path:
    """Fills a folder for the harness's `--include_path`."""
    questions, data = [], folder / "capitals.jsonl"
    for country, cities in re.findall(r"(\w+): (\w+, \w+, \w+)", _CITIES)[:limit]:
        capital, *_ = choices = cities.split(", ")
        questions.append({"country": country, "cities": sorted(choices), "answer": sorted(choices).index(capital)})
    data.write_text("".join(f"{json.dumps(question)}\n" for question in questions), encoding="utf-8")
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    for name, task in _TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **source, **task}), encoding="utf-8")
    return folder
